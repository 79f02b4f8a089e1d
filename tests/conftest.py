import signal

# A shell starts background jobs with SIGINT ignored, which would defeat the Ctrl-C tests.
signal.signal(signal.SIGINT, signal.default_int_handler)
