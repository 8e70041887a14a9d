"""Ranks, requests and the engine that matches them. It knows no optimizer."""
