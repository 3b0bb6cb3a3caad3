import pytest

from support.editor import Editor


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    editor = Editor(tmp_path_factory.mktemp("workspace"))
    yield editor
    status, errors = editor.quit()
    assert status == 0
    assert "Traceback" not in errors, errors


@pytest.fixture
def editor(server, tmp_path):
    """With an empty folder, and no open document."""
    server.folder = tmp_path
    yield server
    server.close()
