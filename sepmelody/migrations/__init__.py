"""Converters from the formats that earlier releases stored."""
