site_name: optisim
site_description: A differentiable simulator for neural networks that compute with incoherent light
site_dir: build/site
use_directory_urls: false  # so that the site also opens from a folder
exclude_docs: |
  *.py
  __pycache__
  !examples/*.py
hooks: [docs/site_pages.py]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.indexes]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # the anchors that GitHub makes

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            docstring_section_style: list
            # One entry may describe several arguments.
            docstring_options: {warn_unknown_params: false, warn_missing_types: false, returns_multiple_items: false}

nav:
  - Start: index.md
  - Train a design:
      - commands.md
      - metasurface.md
      - lightfield.md
      - microring.md
      - percolation.md
      - tolerances.md
      - sweeps.md
      - devices.md
  - Use my data: data.md
  - Describe my device: [models.md, lab_files.md]
  - Convert my network: [chip.md, nonnegative.md]
  - Go to the bench: hardware.md
  - Fabricate: fabrication.md
  - Notebooks:
      - notebooks/index.md
      - notebooks/led_bench.md
      - notebooks/metasurface.md
      - notebooks/lightfield.md
      - notebooks/microring.md
      - notebooks/percolation.md
      - notebooks/your_own_device.md
      - notebooks/chip.md
      - notebooks/nonnegative.md
      - notebooks/hardware.md
  - Python API: [api.md, reference/optisim.md, reference/physics.md, reference/parts.md]
  - About: [results.md, papers.md, architecture.md, changelog.md]
