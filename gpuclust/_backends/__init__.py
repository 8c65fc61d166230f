"""Devices: array transfer, memory and kernel launch. No algorithm lives here."""
