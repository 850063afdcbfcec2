"""Running an object in a child process, so that an engine's crash or hang cannot end the program.

`parent.py` starts the child and makes the calls, `child.py` answers them, and `channel.py` carries both.
This does not use `multiprocessing`: a fork inherits engines that then hang, and a spawn runs the caller's script again.
"""
