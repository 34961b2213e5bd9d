/** Runs `work` now, and again a second after each end. Returns the function that ends this, as an effect does. */
export function repeat(work: () => Promise<unknown>) {
  let wanted = true;
  (async () => {
    while (wanted) {
      await work().catch(() => {});
      await new Promise((done) => setTimeout(done, 1000));
    }
  })();
  return () => void (wanted = false);
}
