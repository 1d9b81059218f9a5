"""Qualifying a machine: the checks and measurements that need a GPU, in one command."""
