import logging

log = logging.getLogger("sd")
log.addHandler(logging.StreamHandler())
log.handlers[0].setFormatter(logging.Formatter("%(levelname)s %(message)s"))
log.setLevel(logging.INFO)
log.propagate = False
