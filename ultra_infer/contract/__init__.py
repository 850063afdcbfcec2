"""The contract of a backend: the classes that it implements, the options that it is given, and how it is found."""
