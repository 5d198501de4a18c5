"""The Ray runtime and the process around it: connecting, accelerators and Ray's private names."""
