"""Exporting a model. It is traced with a `Length` for each free axis, and their formulas are kept.

```text
recorder: the calls of one trace -> graph, rules: their nodes -> branches: one graph for all paths
```
"""
