"""Exporting a model. A trace has fixed shapes, so it is made at several, and those are compared.

```text
probes: trace at several lengths -> merge: find what varies -> rules: write each step as nodes
```
"""
