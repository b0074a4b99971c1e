"""The two ways in which a capture can fall short."""


class CaptureError(Exception):
    """No graph can be written. The message says why, and what to do."""


class Unreadable(Exception):
    """The model does something that no op stands for. The message names it, and becomes the reason of a gap."""
