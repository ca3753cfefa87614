"""How a batch gets from the process that made it onto the device."""
