from tests.cuda.support_table import PAGE, up_to_date


def test_the_docs_tables_follow_the_limits():
    page = PAGE.read_text()
    assert page == up_to_date(page), "run python -m tests.cuda.support_table"
