"""The option `precision="8bit"`: which sites may use it, and how each finds out at run time whether it should."""
