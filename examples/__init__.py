"""Programs that use Tilery. Each runs on its own."""
