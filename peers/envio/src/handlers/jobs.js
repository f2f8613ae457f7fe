import { indexer } from "envio";

const job = process.env.JOB;
const fields = /** @type {const} */ ({ block: ["timestamp"], transaction: ["hash"] });

/** @param {{ block: { number: number, timestamp: number }, transaction: { hash: string }, logIndex: number }} event */
const place = (event) => ({
  id: `${event.block.number}-${event.logIndex}`,
  block_number: event.block.number,
  block_timestamp: event.block.timestamp,
  tx_hash: event.transaction.hash,
  log_index: event.logIndex,
});

if (job === "factory") {
  indexer.contractRegister({ contract: "Factory", event: "PoolCreated" }, async ({ event, context }) => {
    context.chain.Pool.add(event.params.pool);
  });
  indexer.onEvent({ contract: "Factory", event: "PoolCreated", fields }, async ({ event, context }) => {
    if (!context.isPreload) context.Creation.set({ ...place(event), ...event.params });
  });
  indexer.onEvent({ contract: "Pool", event: "Swap", fields }, async ({ event, context }) => {
    if (!context.isPreload) context.Swap.set({ ...place(event), pool: event.srcAddress, ...event.params });
  });
} else {
  indexer.onEvent({ contract: "Token", event: "Transfer", fields }, async ({ event, context }) => {
    const { from, to, value } = event.params;
    const before = job === "balances" && (await Promise.all([context.Balance.get(from), context.Balance.get(to)]));
    if (context.isPreload) return;
    context.Transfer.set({ ...place(event), from, to, value });
    if (before) {
      const moved = from === to ? 0n : value;
      context.Balance.set({ id: from, total: (before[0]?.total ?? 0n) - moved });
      context.Balance.set({ id: to, total: (before[1]?.total ?? 0n) + moved });
    }
  });
}
