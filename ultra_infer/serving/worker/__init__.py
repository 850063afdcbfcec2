"""What runs in a model's worker process: the task, and the work for each API that a task can speak.

The front end makes the requests that these modules define. Requests and answers are pickled, so they hold only plain
values and this library's own classes.
"""
