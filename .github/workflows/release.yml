# A tag such as v0.2.0 publishes the tarball and the image. Started by hand, it only builds and tries them.
name: release

on:
  push:
    tags: ["v[0-9]*"]
  workflow_dispatch:

permissions:
  contents: write
  packages: write

jobs:
  release:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - name: Build the tarball, and the image from it
        run: |
          docker build --file Containerfile --target tarball --output "$RUNNER_TEMP/dist" .
          docker build --file Containerfile --tag fluxcore .
          cd "$RUNNER_TEMP/dist"
          sha256sum -- *.tar.gz > SHA256SUMS

      - name: Render the demo with each
        run: |
          tar -xzf "$RUNNER_TEMP"/dist/*.tar.gz -C "$RUNNER_TEMP" --strip-components=1
          cd "$RUNNER_TEMP"
          demo=(run demo "a red circle" --device cpu --seed 1 --output -)
          bin/fluxcore "${demo[@]}" > tarball.png
          docker run --rm --network none fluxcore "${demo[@]}" > image.png
          cmp tarball.png image.png

      - uses: actions/upload-artifact@v4
        with:
          name: tarball
          path: ${{ runner.temp }}/dist

      - name: Publish
        if: github.event_name == 'push'
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          version=$(docker run --rm fluxcore -V | cut -d ' ' -f 2)
          if [ "$GITHUB_REF_NAME" != "v$version" ]; then
            echo "::error::the tag is $GITHUB_REF_NAME, but Cargo.toml has the version $version"
            exit 1
          fi
          image=ghcr.io/${GITHUB_REPOSITORY,,}
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          for tag in "$version" latest; do
            docker tag fluxcore "$image:$tag"
            docker push "$image:$tag"
          done
          gh release create "$GITHUB_REF_NAME" --verify-tag --notes "CHANGELOG.md says what has changed." "$RUNNER_TEMP"/dist/*
