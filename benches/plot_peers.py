"""Draw the ratios that peers.py gives as JSON on stdin, to the SVG that is named. Needs matplotlib."""

import json
import sys

import matplotlib.pyplot as plt

# Okabe and Ito's blue and orange, as in tare's own plots.
PANELS = [("Prefill", "#0072b2"), ("Decode", "#e69f00")]


def main() -> None:
    figures = json.load(sys.stdin)
    names = list(figures["rows"])
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tare", "font.size": 9})
    figure, panels = plt.subplots(
        1, 2, sharex=True, sharey=True, figsize=(8, 1.2 + 0.3 * len(names)), layout="constrained"
    )
    for index, (panel, (title, colour)) in enumerate(zip(panels, PANELS, strict=True)):
        leads = [figures["rows"][name][index] for name in names]
        errors = [[it["estimate"] - it["low"] for it in leads], [it["high"] - it["estimate"] for it in leads]]
        bars = panel.barh(names, [it["estimate"] for it in leads], xerr=errors, color=colour, height=0.6)
        panel.bar_label(bars, [f"{it['estimate']:.2f}" for it in leads], padding=3)
        panel.axvline(1, color="black", linewidth=0.8, linestyle="--")
        panel.margins(x=0.12)
        panel.set_title(title)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.suptitle("tare's speed over the better of llama.cpp and ik_llama.cpp, with 95% intervals")
    figure.supxlabel(figures["caption"], fontsize=8)
    figure.savefig(sys.argv[1], metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
