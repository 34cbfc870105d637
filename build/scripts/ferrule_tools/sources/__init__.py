"""Third-party sources: found, verified against their pins, and only then unpacked."""
