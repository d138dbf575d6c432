// The worker that unpacks the scene and sorts it, so that neither holds up the page. It does one sort at a time.

class Sorter {
  // `listener` has onGaussians(gaussians), onOrder(order) and onError(text).
  constructor(spz, listener) {
    this.source = URL.createObjectURL(new Blob([SOURCES.worker], { type: "text/javascript" }));
    this.worker = new Worker(this.source);
    this.order = null; // which is the worker's while it sorts
    this.forward = null; // of the latest sort
    this.worker.onerror = (event) => listener.onError(event.message ?? "its worker was not allowed to start");
    this.worker.onmessage = ({ data: { gaussians, order, error } }) => {
      if (error) return listener.onError(error);
      this.order = order ?? new Uint32Array(gaussians.rows * TEXTURE_WIDTH);
      if (gaussians) listener.onGaussians(gaussians);
      else listener.onOrder(order);
    };
    this.worker.postMessage({ spz, width: TEXTURE_WIDTH });
  }

  // Starts a sort along `forward` if one is needed and the worker is free. Returns whether that order has come.
  request(forward) {
    if (!this.order) return false;
    if (this.forward?.every((value, axis) => value === forward[axis])) return true;
    this.worker.postMessage({ forward, order: this.order }, [this.order.buffer]);
    this.order = null;
    this.forward = forward;
    return false;
  }

  stop() {
    this.worker.onmessage = null;
    this.worker.terminate();
    URL.revokeObjectURL(this.source);
  }
}
