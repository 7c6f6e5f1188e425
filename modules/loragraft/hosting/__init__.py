"""From a request to a changed model. `graft.py` calls the steps in this order:

1. `request.py` checks the request, and gives each layer its strength.
2. `prepare.py` reads each adapter and cuts it to the layers; `compression.py` solves what can't stay exact.
3. `plan.py` stacks the adapters layer by layer, and gives each stack a route.
4. `mounting.py` copies the stacks to the device and puts them on. No earlier step changes the model.

Steps 2 and 3 ask `planner.py` what a layer can carry. `widening.py` is for control LoRAs.
"""
