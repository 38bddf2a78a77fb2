"""What the client and the driver have in common. Not a public interface."""

__version__ = "0.3.0"
