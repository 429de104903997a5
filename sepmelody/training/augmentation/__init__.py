"""Dynamic mixing: random mixture specs, sampled on the CPU and rendered on the device."""
