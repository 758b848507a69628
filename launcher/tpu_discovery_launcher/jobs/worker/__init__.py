"""The program that runs on a worker. It is sent over each ssh connection, and never installed.

It uses only the standard library of Python 3.8, and imports little, since every login pays for that.
"""
