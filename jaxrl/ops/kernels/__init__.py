"""All code that depends on the kind of device, each piece beside its plain form. Internal."""
