"""What Linux and the GPU drivers tell: sysfs, /proc, udev, KFD and NVML."""
