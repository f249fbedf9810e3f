"""What runs in the sandbox. It is sent there as source, so it imports only the standard library.

Every reply pays for its start-up, so slow imports (dataclasses, decimal) are put off.
"""
