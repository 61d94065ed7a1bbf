"""LoRA adapters, seen merged into their base or under other names.

`updates` is the form that they all pass through. `mindformers` and `peft` read and write it.
"""
