import pytest

from tests.model.variants import VARIANTS
from tests.support import tiny


@pytest.fixture(scope="session")
def variants(bases, tmp_path_factory):
    made = {}

    def of(architecture, names):
        for name in names:
            if (architecture, name) not in made:
                folder = tmp_path_factory.mktemp(name)
                made[architecture, name] = tiny.make_adapter(bases(architecture), folder, len(made), **VARIANTS[name])
        return {name: made[architecture, name] for name in names}

    return of
