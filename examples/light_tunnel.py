"""Which lights drive which sensors on a real optics bench?

Usage: python light_tunnel.py FOLDER

FOLDER holds the files of `lt_interventions_standard_v1` from the Causal Chambers
(Gamella, Peters and Bühlmann 2025; causalchamber.org; CC BY 4.0).
"""

import sys
from pathlib import Path

import pplci

COLOURS = ["red", "green", "blue"]
SENSORS = ["current", "ir_1", "vis_1", "ir_2", "vis_2"]

targets = {"uniform_reference": []} | {f"uniform_{colour}_mid": [colour] for colour in COLOURS}
files = [Path(sys.argv[1], f"{name}.csv") for name in targets]
data = pplci.read(files, targets=targets, variables=COLOURS + SENSORS, soft=False)

forward_effects = pplci.effects(data, causes=COLOURS, outcomes=SENSORS)
reverse_effects = pplci.effects(data, causes=SENSORS, outcomes=COLOURS)
for colour in COLOURS:
    for sensor in SENSORS:
        forward, reverse = forward_effects[colour, sensor], reverse_effects[sensor, colour]
        print(f"{colour} on {sensor}: {forward.text} ({forward.route}); reverse: {reverse.text} ({reverse.route})")

print(pplci.check(data))
print("""
Every colour raises every sensor, as the bench is wired. The model check fails: the sensors respond
slightly nonlinearly, and grow noisier in brighter light. The sets above do not rest on that model.
Each interval is the slope over the rows that set its colour, so it holds for that range of light.
Each reverse set holds its true value, {0}. After a failed check it also allows for feedback.""")
