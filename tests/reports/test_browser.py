"""The pages, as Chromium lays them out on a desktop and on a phone."""

import pytest

from tests.browser import chromium, needs_chromium

pytestmark = needs_chromium
PAGES = ["table", "tree", "crowd", "personal", "study", "unfinished", "comparison"]
PAGES += ["released_batch_norm", "released_plant", "released_study"]
LAYOUT = """(() => {
  const all = selector => [...document.querySelectorAll(selector)], box = element => element.getBoundingClientRect();
  const top = {answer: box(all('.answer')[0]).bottom, grave: all('.grave').map(warning => box(warning).top)[0] ?? 0};
  all('details').forEach(details => details.open = true);
  all('.scroll').forEach(frame => frame.scrollLeft = frame.scrollWidth);
  const inside = (inner, outer) => inner.left >= outer.left - 1 && inner.right <= outer.right + 1;
  return {
    ...top,
    overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
    scrolled: all('.scroll').filter(frame => frame.scrollLeft > 0).length,
    lostNames: all('tbody th').filter(th => !inside(box(th), box(th.closest('.scroll')))).map(th => th.textContent),
    widestName: Math.max(...all('tbody th').map(th => box(th).width)),
    smallestText: Math.min(...all('svg text').map(t => parseFloat(getComputedStyle(t).fontSize) * t.getScreenCTM().a)),
    cutTexts: all('svg text').filter(text => !inside(box(text), box(text.closest('svg')))).map(t => t.textContent),
  };
})()"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as started:
        yield started


@pytest.mark.parametrize("width", [1280, 390])
@pytest.mark.parametrize("name", PAGES)
def test_the_answer_is_on_the_first_screen_plots_are_legible_and_tables_keep_their_names(browser, folders, name, width):
    browser.open((folders / name / "report.html").as_uri(), width, 800)
    found = browser.value(LAYOUT)
    assert found["answer"] < 400 and found["grave"] < 600
    assert found["overflow"] == 0 and not browser.errors
    assert found["smallestText"] >= 11 and not found["cutTexts"]
    assert not found["lostNames"] and found["widestName"] < 0.4 * width
    assert found["scrolled"] or width > 390


def test_the_confusion_matrix_is_shaded_by_each_cells_share(browser, folders):
    browser.open((folders / "released_batch_norm" / "report.html").as_uri(), 1280, 800)
    rows = browser.value(
        """[...document.querySelectorAll('.confusion tbody tr')].map(row => [...row.querySelectorAll('td')].map(
             cell => [+cell.textContent, ...getComputedStyle(cell).backgroundColor.match(/[\\d.]+/g).map(Number)]))"""
    )
    shades = []
    for down, row in enumerate(rows):
        for across, (count, red, _, blue, opacity) in enumerate(row):
            assert (opacity > 0) == (count > 0) and (not count or (blue > red) == (down == across))
            shades.append((count / sum(cell[0] for cell in row), opacity))
    assert [opacity for _, opacity in sorted(shades)] == sorted(opacity for _, opacity in shades)
    assert len(set(shades)) > 2
