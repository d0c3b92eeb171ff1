"""The daemon: the sockets, timing rules and recording around a `Tracker`."""
