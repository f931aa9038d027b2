"""From a call's jobs to instruction streams.

`plans` keeps what the passes made of each step and shape, and `templates` holds that as words with
relocations. `dispatch` places the call's memory and cuts its work, and `stream` links and patches.
`cost` gives the search the modelled time of a plan, and `demand` a step's roofline.
"""
