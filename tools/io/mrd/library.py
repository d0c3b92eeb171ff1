"""The `ismrmrd` package, imported without its side effect of enabling all warnings in the process."""

import warnings

with warnings.catch_warnings(record=True, action="ignore"):
    import ismrmrd
    from ismrmrd.serialization import ISMRMRDMessageID as MessageId

__all__ = ["MessageId", "ismrmrd"]
