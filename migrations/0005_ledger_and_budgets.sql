-- The ledger, budgets, and runs that wait an outage out. Earlier releases never read these tables.

-- One row for each request that a provider billed. It refers to no session, and so outlives them.
CREATE TABLE agent_ledger (
    id                  uuid PRIMARY KEY,  -- The request's, so that storing it again does nothing.
    at                  timestamptz NOT NULL DEFAULT now(),
    input_tokens        bigint NOT NULL DEFAULT 0,
    output_tokens       bigint NOT NULL DEFAULT 0,
    cached_tokens       bigint NOT NULL DEFAULT 0,
    cache_write_tokens  bigint NOT NULL DEFAULT 0,
    reasoning_tokens    bigint NOT NULL DEFAULT 0,
    format              smallint NOT NULL DEFAULT 1,
    estimated           boolean NOT NULL,  -- The provider did not say what it had used.
    cost                numeric,  -- Dollars, or NULL if the model has no price.
    agent               text NOT NULL,
    model               text,  -- NULL for a request that a kill cut off, until it has been made again.
    tenant_id           text,
    user_id             text
);

CREATE INDEX agent_ledger_by_time ON agent_ledger USING brin (at) WITH (autosummarize = on);
CREATE INDEX agent_ledger_by_tenant ON agent_ledger (tenant_id, at) WHERE tenant_id IS NOT NULL;
CREATE INDEX agent_ledger_by_user ON agent_ledger (user_id, at) WHERE user_id IS NOT NULL;

-- What each budget has spent in its current period. Only agent_reserve_v1 writes here, so no commit waits for a row.
CREATE TABLE agent_budgets (
    key     bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    starts  date NOT NULL,
    format  smallint NOT NULL DEFAULT 1,
    digest  text COLLATE "C" NOT NULL,  -- Of its name and period. The name may hold an id that is to be erased.
    spent   numeric NOT NULL DEFAULT 0,  -- Not counting its reservations.
    UNIQUE (digest, starts)
) WITH (fillfactor = 50);

-- What a request is expected to cost or, once it is settled, what it did.
CREATE TABLE agent_reservations (
    request  uuid NOT NULL,
    budget   bigint NOT NULL REFERENCES agent_budgets ON DELETE CASCADE,
    made_at  timestamptz NOT NULL DEFAULT now(),
    run_id   uuid,  -- NULL for a request outside any run.
    epoch    integer,
    format   smallint NOT NULL DEFAULT 1,
    settled  boolean NOT NULL DEFAULT false,
    amount   numeric NOT NULL,
    PRIMARY KEY (request, budget)
) WITH (fillfactor = 50);

CREATE INDEX agent_reservations_by_budget ON agent_reservations (budget);

-- The id under which the ledger has the request that the owner of a run's epoch was making when it died.
CREATE FUNCTION agent_cut_request_v1(run uuid, epoch integer) RETURNS uuid LANGUAGE sql IMMUTABLE AS $$
    SELECT left(encode(sha256(uuid_send(run) || int4send(epoch)), 'hex'), 32)::uuid
$$;

-- An owner that died with no calls to run was asking its model, so the ledger gets a row for that request.
-- It is a trigger because a replica of the first release may be the one that takes the run from the dead owner.
CREATE FUNCTION agent_note_cut_request_v1() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    INSERT INTO agent_ledger (id, tenant_id, user_id, agent, estimated, cost)
    SELECT agent_cut_request_v1(OLD.run_id, OLD.epoch), OLD.tenant_id, OLD.user_id, OLD.agent, true, 0
    WHERE NOT EXISTS (SELECT FROM agent_replicas WHERE id = OLD.owner AND alive_until > now())
        AND NOT EXISTS (SELECT FROM agent_facts WHERE session = OLD.key AND kind = 'call' AND position = OLD.message_count - 1)
    ON CONFLICT (id) DO NOTHING;
    RETURN NULL;
END $$;

CREATE TRIGGER agent_owner_lost AFTER UPDATE OF owner ON agent_sessions FOR EACH ROW
    WHEN (NEW.version = OLD.version AND OLD.owner IS NOT NULL AND NEW.owner IS NULL) EXECUTE FUNCTION agent_note_cut_request_v1();

-- Puts a request in the ledger if it has `usage`, and settles its reservations. Doing so again changes nothing.
-- An owner's first request is the one that a kill has cut off, if any has, and so gives that one its estimate.
CREATE FUNCTION agent_effect_bill_v1(INOUT s agent_sessions, bill jsonb) LANGUAGE plpgsql AS $$
DECLARE
    used jsonb := bill->'usage';
BEGIN
    IF used IS NOT NULL THEN
        INSERT INTO agent_ledger (id, tenant_id, user_id, agent, model, estimated, cost,
            input_tokens, output_tokens, cached_tokens, cache_write_tokens, reasoning_tokens)
        VALUES ((bill->>'id')::uuid, s.tenant_id, s.user_id, bill->>'agent', bill->>'model', bill ? 'estimated',
            (used->>'cost')::numeric, (used->>'inputTokens')::bigint, (used->>'outputTokens')::bigint, (used->>'cachedTokens')::bigint,
            coalesce((used->>'cacheWriteTokens')::bigint, 0), coalesce((used->>'reasoningTokens')::bigint, 0))
        ON CONFLICT (id) DO NOTHING;
    END IF;
    IF bill ? 'after' THEN
        UPDATE agent_ledger cut
        SET (agent, model, cost, input_tokens, output_tokens, cached_tokens, cache_write_tokens, reasoning_tokens) = (
            SELECT agent, model, cost, input_tokens, output_tokens, cached_tokens, cache_write_tokens, reasoning_tokens
            FROM agent_ledger WHERE id = (bill->>'id')::uuid)
        WHERE cut.model IS NULL AND cut.id = ANY (ARRAY(
            SELECT agent_cut_request_v1((bill->'after'->>'run')::uuid, n) FROM generate_series(1, (bill->'after'->>'epochs')::integer) n));
    END IF;
    IF bill ? 'reserved' THEN
        UPDATE agent_reservations SET settled = true, amount = CASE WHEN used IS NULL THEN 0 ELSE coalesce((used->>'cost')::numeric, amount) END
        WHERE request = (bill->>'id')::uuid AND NOT settled;
    END IF;
END $$;

-- Stores bills that have no commit to go with. Nothing fences them, since a replaced owner's requests were billed too.
-- Such an owner knows what it asked, so it also takes back the request that it was assumed to have been making.
CREATE FUNCTION agent_bill_v1(session_key bigint, bills jsonb, run uuid, lost_epoch integer) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '5s' SET enable_seqscan = off AS $$
DECLARE
    s agent_sessions;
BEGIN
    -- The ids are read under a lock, so that none comes back after it has been erased.
    SELECT tenant_id, user_id INTO s.tenant_id, s.user_id FROM agent_sessions WHERE key = session_key FOR KEY SHARE;
    PERFORM agent_effect_bill_v1(s, bill) FROM jsonb_array_elements(bills) bill;
    DELETE FROM agent_ledger WHERE id = agent_cut_request_v1(run, lost_epoch);
END $$;

-- Locks a budget's row for the current period, moves its settled reservations into `spent`, and says how it stands.
-- If there is no room for `wanted`, those whose owners have gone are moved too, at what they were expected to cost.
CREATE FUNCTION agent_balance_v1(
    given jsonb, wanted numeric, OUT budget_key bigint, OUT unspent numeric, OUT reserved numeric
) LANGUAGE plpgsql AS $$
DECLARE
    began date := CASE given->>'period' WHEN 'total' THEN 'epoch' ELSE date_trunc(given->>'period', now() AT TIME ZONE 'UTC') END;
    moved numeric;
    stranded numeric := 0;
BEGIN
    LOOP
        SELECT key, (given->>'usd')::numeric - spent INTO budget_key, unspent FROM agent_budgets
        WHERE digest = given->>'digest' AND starts >= began ORDER BY starts DESC LIMIT 1 FOR NO KEY UPDATE;
        EXIT WHEN FOUND;
        INSERT INTO agent_budgets (digest, starts) VALUES (given->>'digest', began) ON CONFLICT DO NOTHING;
        DELETE FROM agent_budgets WHERE digest = given->>'digest' AND starts < began - 31;
    END LOOP;
    -- A request that cost nothing may have no ledger row, so its reservation stays a while to show that it is over.
    WITH gone AS (
        DELETE FROM agent_reservations WHERE budget = budget_key AND settled
            AND (amount > 0 OR made_at < now() - interval '10 minutes' OR EXISTS (SELECT FROM agent_ledger WHERE id = request))
        RETURNING amount)
    SELECT coalesce(sum(amount), 0) INTO moved FROM gone;
    SELECT coalesce(sum(amount), 0) INTO reserved FROM agent_reservations WHERE budget = budget_key;
    IF moved + reserved + wanted > unspent THEN
        WITH gone AS (
            DELETE FROM agent_reservations WHERE budget = budget_key AND request = ANY (ARRAY(
                SELECT request FROM agent_reservations held WHERE budget = budget_key AND CASE
                    WHEN run_id IS NULL THEN made_at < now() - interval '10 minutes'
                    ELSE NOT EXISTS (SELECT FROM agent_runs WHERE id = held.run_id AND epochs = held.epoch AND status IS NULL) END
                FOR UPDATE SKIP LOCKED))
            RETURNING amount)
        SELECT coalesce(sum(amount), 0) INTO stranded FROM gone;
        SELECT coalesce(sum(amount), 0) INTO reserved FROM agent_reservations WHERE budget = budget_key;
    END IF;
    UPDATE agent_budgets SET spent = spent + moved + stranded WHERE key = budget_key AND moved + stranded > 0;
    unspent := unspent - moved - stranded;
END $$;

-- Reserves each request's `amount` in all of `budgets`, which every caller lists in the same order.
-- A request is 'granted', or has to 'wait' until others are settled, or finds the tightest budget 'spent'. If that
-- has less than its amount but at least its `least`, it gets all that is left. Asking again for one changes nothing,
-- also if the network delivers the question once the request is over. An owner that has lost its run gets nothing.
CREATE FUNCTION agent_reserve_v1(budgets jsonb, requests jsonb) RETURNS TABLE (verdict text, tightest integer, remaining numeric)
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '5s' SET enable_seqscan = off AS $$
DECLARE
    wanted numeric := (SELECT sum((one->>'amount')::numeric) FROM jsonb_array_elements(requests) one);
    keys bigint[] := '{}';
    room numeric;
    balance record;
    asked record;
BEGIN
    FOR n IN 0 .. jsonb_array_length(budgets) - 1 LOOP
        balance := agent_balance_v1(budgets->n, wanted);
        keys := keys || balance.budget_key;
        room := least(room, balance.unspent - balance.reserved);
        IF n = 0 OR balance.unspent < remaining THEN SELECT n, balance.unspent INTO tightest, remaining; END IF;
    END LOOP;
    FOR asked IN SELECT * FROM jsonb_to_recordset(requests) r (id uuid, run uuid, epoch integer, amount numeric, "least" numeric) LOOP
        IF EXISTS (SELECT FROM agent_reservations WHERE request = asked.id) OR EXISTS (SELECT FROM agent_ledger WHERE id = asked.id) THEN
            verdict := 'granted';
        ELSIF asked.run IS NOT NULL AND NOT EXISTS (SELECT FROM agent_runs WHERE id = asked.run AND epochs = asked.epoch AND status IS NULL) THEN
            verdict := 'wait';
        ELSIF asked.least > remaining OR (remaining <= 0 AND asked.amount > 0) THEN
            verdict := 'spent';
        ELSIF least(asked.amount, remaining) > room THEN
            verdict := 'wait';
        ELSE
            INSERT INTO agent_reservations (request, budget, run_id, epoch, amount)
            SELECT asked.id, key, asked.run, asked.epoch, least(asked.amount, remaining) FROM unnest(keys) key;
            room := room - least(asked.amount, remaining);
            verdict := 'granted';
        END IF;
        RETURN NEXT;
    END LOOP;
END $$;

-- Leaves a run with no owner, and due after some seconds. As it counts as dispatched, it is not among the runs that
-- wait for a slot until then.
CREATE FUNCTION agent_effect_defer_v1(INOUT s agent_sessions, seconds jsonb) LANGUAGE plpgsql AS $$
BEGIN
    s.owner := NULL;
    s.epoch := s.epoch + 1;
    s.dispatched := true;
    s.status := 'queued';
    s.due_at := now() + make_interval(secs => seconds::float);
    UPDATE agent_runs SET epochs = s.epoch, claims = claims - 1 WHERE id = s.run_id;  -- The next claim is no takeover.
    UPDATE agent_sessions SET format = 2 WHERE key = s.key AND format < 2;
END $$;

CREATE OR REPLACE FUNCTION agent_apply_v1(INOUT s agent_sessions, c jsonb, messages text, new_state jsonb) LANGUAGE plpgsql AS $$
DECLARE
    attempt uuid := c->>'attempt';
    effect text;
    given jsonb;
BEGIN
    FOR effect, given IN SELECT key, value FROM jsonb_array_elements(c->'effects') item (one), jsonb_each(one) LOOP
        CASE effect
            WHEN 'append' THEN s := agent_effect_append_v1(s, given, messages);
            WHEN 'bill' THEN s := agent_effect_bill_v1(s, given);
            WHEN 'start' THEN s := agent_effect_start_v1(s, given, attempt);
            WHEN 'unstage' THEN s := agent_effect_unstage_v1(s, given);
            WHEN 'state' THEN s := agent_effect_state_v1(s, new_state);
            WHEN 'open' THEN s := agent_effect_open_v1(s, given);
            WHEN 'end' THEN s := agent_effect_end_v1(s, given);
            WHEN 'attributes' THEN s := agent_effect_attributes_v1(s, given);
            WHEN 'ask' THEN s := agent_effect_ask_v1(s, given);
            WHEN 'answer' THEN s := agent_effect_answer_v1(s, given);
            WHEN 'format2' THEN PERFORM agent_require_format_2_v1(s.key);
            WHEN 'close' THEN s := agent_effect_close_v1(s, given);
            WHEN 'rebase' THEN s := agent_effect_rebase_v1(s, given);
            WHEN 'rewind' THEN s := agent_effect_rewind_v1(s, given);
            WHEN 'copy' THEN s := agent_effect_copy_v1(s, given);
            WHEN 'reindex' THEN s := agent_effect_reindex_v1(s, given);
            WHEN 'stopChildren' THEN s := agent_effect_stop_children_v1(s, given);
            WHEN 'post' THEN s := agent_effect_post_v1(s, given, attempt);
            WHEN 'withdraw' THEN s := agent_effect_withdraw_v1(s, given, attempt);
            WHEN 'unsend' THEN s := agent_effect_unsend_v1(s, given);
            WHEN 'read' THEN s := agent_effect_read_v1(s, given);
            WHEN 'keep' THEN s := agent_effect_keep_v1(s, given);
            WHEN 'file' THEN s := agent_effect_file_v1(s, given);
            WHEN 'unfile' THEN s := agent_effect_unfile_v1(s, given);
            WHEN 'compact' THEN s := agent_effect_compact_v1(s, given);
            WHEN 'use' THEN s := agent_effect_use_v1(s, given);
            WHEN 'inherit' THEN s := agent_effect_inherit_v1(s, given);
            WHEN 'defer' THEN s := agent_effect_defer_v1(s, given);
            ELSE RAISE feature_not_supported USING MESSAGE = format('there is no effect %L', effect);
        END CASE;
    END LOOP;
END $$;
