"""Offline analysis: replay, movement statistics and exports."""
