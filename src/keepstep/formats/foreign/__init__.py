"""Other tools' formats, with one module or package for each, and the code that they share."""
