"""SDNQ's layers, in sdnq 0.3 and in the 0.2.3 that SD.Next vendors, with the routes that only they can take."""
