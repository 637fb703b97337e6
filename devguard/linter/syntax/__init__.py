"""The only code that sees source text. It turns the parts that matter into terms."""
