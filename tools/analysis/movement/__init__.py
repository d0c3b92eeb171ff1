"""Fetal movement statistics for one series, and their plot for a cohort."""
