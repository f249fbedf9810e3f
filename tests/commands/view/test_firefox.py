"""The page's main path in Firefox."""

import pytest
from marionette_driver import By, Wait

from browsing import FIREFOX, PATIENCE, PLACE, as_file, firefox, served

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not FIREFOX, reason="needs firefox-esr or firefox on PATH"),
]


def test_curves_samples_a_search_and_a_new_step_in_a_file_and_served(write_run, tmp_path):
    def rows(step):
        tokens = {"text": ["Step", f" {step}"], "teacher_kl": [0, 2], "logprob": [-1, -1]}
        return [{"step": step, "group": 0, "completion": f"Step {step}", "per_token": tokens}]

    folder = write_run("run", samples={("train", step): rows(step) for step in (1, 2, 3)})

    def find(selector):
        return browser.find_element(By.CSS_SELECTOR, selector)

    def script(code, *args):
        return browser.execute_script(code, script_args=args, sandbox=None)

    def shows(selector, text):
        code = "return document.querySelector(arguments[0])?.innerText ?? ''"
        wait = Wait(browser, timeout=PATIENCE)
        wait.until(lambda _: text in script(code, selector), message=f"{text} in {selector}")

    def mouse():
        return browser.actions.sequence("pointer", "mouse", {"pointerType": "mouse"})

    with firefox(tmp_path) as browser, served(folder.path) as url:
        for address in (as_file(folder), url):
            browser.navigate(address)
            plot = find("body[data-ready] .chart")
            shows(".reply", "Step 3")
            token = find(".token:last-child")
            assert token.value_of_css_property("background-color") == "rgba(245, 130, 32, 0.85)"
            mouse().pointer_move(0, 0, origin=token).perform()
            shows("#tip", "KL to the teacher\t2")

            place = script(f"return ({PLACE})(arguments[0], [2, 0.5])", plot)
            x, y = (round(plot.rect[axis] + place[axis]) for axis in "xy")
            mouse().pointer_move(x, y).click().perform()
            shows("#tip", "teacher_kl\t0.5")
            shows(".reply", "Step 2")

            find("#everywhere").click()
            find("#search").send_keys("step 1")
            shows("#found", "1 sample matches: 1 in training")
            shows(".reply", "Step 1")
            assert script("return [...CSS.highlights.get('found')].map(String)") == ["Step 1"]

        folder.save_samples("train", 10, rows(10))
        folder.log({"step": 10, "teacher_kl": 0.125})
        shows("figure output", "0.125")
        shows("#samples", "Step 10")
