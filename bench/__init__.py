"""The latency benchmark and the baselines with which it compares fetaltrack."""
