"""The error of an export that cannot be faithful."""


class ExportError(NotImplementedError):
    """The function does something that has no ONNX counterpart here."""

    primitive = ""
    line = ""

    def __str__(self) -> str:
        what = f"`{self.primitive}`" if self.primitive else "the function"
        where = f" at {self.line}" if self.line else ""
        return f"Cannot export {what}{where}: {self.args[0]}."


class TransformedError(Exception):
    """`vmap` or a derivative met an operation's ONNX back end, which has no rules for them."""
