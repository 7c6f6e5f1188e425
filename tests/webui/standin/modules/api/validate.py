log_cost = {}
