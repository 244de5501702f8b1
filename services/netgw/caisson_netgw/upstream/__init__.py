"""Resolving, vetting and dialling allowed hosts, from outside the namespaces."""
