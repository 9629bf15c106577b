"""The algebra's errors."""


class LayoutError(ValueError):
    """An input is malformed, or an operation has no result that keeps its promise."""


class LayoutTypeError(LayoutError, TypeError):
    """An argument is the wrong kind of thing, such as a float in a shape."""
