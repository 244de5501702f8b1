"""The pager: a process that serves VMs their memory, drives and images through FUSE.

It has neither keys nor the bucket. It reads chunks from the worker's cache, and asks the vmm for
those that are not there. All that it knows is on disk or in its journal, so it can be killed at any
moment: VMs then wait for its successor.
"""
