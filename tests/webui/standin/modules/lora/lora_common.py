loaded_networks = []
