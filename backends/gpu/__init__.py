"""What CUDA and OpenCL share: the schedules, the C renderer, the driver, the runtime and the megakernel."""
