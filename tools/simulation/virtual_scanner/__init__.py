"""A simulated scanner in a closed feedback loop with a real daemon, and the figure of `fetaltrack demo`."""
