"""Fetching and decoding the files of requests, within limits that they all share."""
