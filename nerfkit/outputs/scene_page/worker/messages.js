// The worker's side of scripts/sorter.js. It is first sent the file, and then directions to sort along.

let depthSort;

async function answer({ spz, width, forward, order }) {
  if (spz) {
    const { positions, ...gaussians } = await readSpz(spz, width);
    depthSort = new DepthSort(positions);
    postMessage({ gaussians }, [gaussians.texels.buffer]);
  } else {
    depthSort.sort(forward, order);
    postMessage({ order }, [order.buffer]);
  }
}

onmessage = ({ data }) => answer(data).catch((error) => postMessage({ error: String(error) }));
